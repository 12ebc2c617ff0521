"""Choosing the channels of an array: those that the config names, or those that a network was trained on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from voxmill.errors import UserError, current_interface, format_value, mention
from voxmill.io.stored import RGB
from voxmill.volumes.layout import Layout

MOST_LISTED = 12


class Channels(NamedTuple):
    """An array's layout, with the name of each channel that it reads. A name that is not known is empty."""

    layout: Layout
    names: tuple[str, ...]

    @staticmethod
    def of(layout: Layout, stated: Sequence[str]) -> "Channels":
        """Return all channels of a layout, with the names that its file states, if those are of these channels."""
        if layout.picked == (0,):
            # Grey was saved as colour.
            return Channels(layout, ("",))
        fit = len(stated) == layout.length("c") or (tuple(stated) == RGB and layout.length("c") == 4)
        return Channels(layout, (*stated, "")[: layout.channels] if fit else ("",) * layout.channels)

    def __str__(self) -> str:
        """Return the channels as a message lists them."""
        if not any(self.names):
            return "1 channel" if len(self.names) == 1 else f"{len(self.names)} channels"
        listed = [format_value(name) if name else "unnamed" for name in self.names[:MOST_LISTED]]
        more = ", …" if len(self.names) > MOST_LISTED else ""
        return f"{'the channel' if len(self.names) == 1 else f'{len(self.names)} channels,'} {', '.join(listed)}{more}"

    def pick(self, indices: Sequence[int]) -> "Channels":
        """Return only the channels with those indices, in that order."""
        stored = self.layout.picked or range(self.layout.length("c"))
        picked = tuple(stored[index] for index in indices)
        are_all = picked == tuple(range(self.layout.length("c")))
        return Channels(
            replace(self.layout, picked=None if are_all else picked), tuple(self.names[index] for index in indices)
        )

    def indices_of(self, name: str) -> list[int]:
        """Return the indices of the channels with a name, whatever its case."""
        return [index for index, own in enumerate(self.names) if name and own.casefold() == name.casefold()]

    def choose(self, wanted: Sequence[str]) -> "Channels":
        """Return the channels that the user gives by name or by index. `name=` or `index=` in front says which."""
        return self.pick([self._index_of(name) for name in wanted])

    def _index_of(self, wanted: str) -> int:
        kind, _, value = wanted.partition("=") if wanted.startswith(("name=", "index=")) else ("", "", wanted)
        is_index = value.isascii() and value.isdecimal() and len(value) < 9 and int(value) < len(self.names)
        by_index = [int(value)] if is_index and kind != "name" else []
        by_name = self.indices_of(value) if kind != "index" else []
        if by_index and by_name and by_index != by_name:
            raise UserError(f"{value} is one channel's index, and another's name. Give index={value} or name={value}.")
        if len(by_name) > 1:
            raise UserError(f"its channels {by_name} are all called {format_value(value)}. Give one's index.")
        if not by_index and not by_name:
            choices = "Give one of those names, or" if any(self.names) else "Give"
            raise UserError(
                f"it has no channel {format_value(value)}, but {self}. "
                f"{choices} an index from 0 to {len(self.names) - 1}.{self._if_misread()}"
            )
        return (by_index or by_name)[0]

    def for_network(self, taken: tuple[str, ...], are_chosen: bool) -> "Channels":
        """Return the channels for a network that takes those with the names `taken`.

        Unless the user has chosen them, they are found by their names, or else taken in their order.
        """
        matches = [self.indices_of(name) for name in taken]
        if not are_chosen and all(len(indices) == 1 for indices in matches):
            return self.pick([index for (index,) in matches])
        is_grey = len(self.names) == 1 and (self.layout.picked or self.layout.axes != "zyx")
        if is_grey and taken in (RGB, ("",) * 3):
            return self.pick([0, 0, 0])
        is_misplaced = any(indices and place not in indices for place, indices in enumerate(matches))
        if len(self.names) == len(taken) and (are_chosen or not is_misplaced):
            return self
        cause = f"it has {self}, but the network takes {Channels(self.layout, taken)}."
        if len(self.names) < len(taken):
            way_out = "Choose as many" if are_chosen else f"Add the files of the others with {_adding()}"
            raise UserError(f"{cause} {way_out}.{self._if_misread()}")
        example = list(map(str, range(len(taken))))
        raise UserError(f"{cause} Choose {len(taken)}, as with {mention_channels(example)}.{self._if_misread()}")

    def _if_misread(self) -> str:
        """Return the advice for an axis that nothing but a guess makes one of channels, or of sections."""
        axes = self.layout.stored_axes
        if any(self.names) or ("c" in axes) == ("z" in axes):
            return ""
        if "c" in axes:
            return f" If those are sections, give {mention('axes', axes.replace('c', 'z'))}."
        return f" If its sections are channels, give {mention('axes', axes.replace('z', 'c'))}."


def mention_channels(channels: Sequence[str]) -> str:
    """Return what the user types to choose those channels of raw."""
    if current_interface().has_config:
        return f"`raw: {{path: ..., channels: [{', '.join(channels)}]}}`"
    return mention("channels", " ".join(channels))


def _adding() -> str:
    return "`raw: [FIRST, SECOND]`" if current_interface().has_config else mention("add_channel", "PATH")
