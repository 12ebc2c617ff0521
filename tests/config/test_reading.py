import pytest
from projects import with_what_it_builds_on

from voxmill.config.validation import as_data, with_values
from voxmill.errors import UserError
from voxmill.modalities import parse_experiment
from voxmill.planner import read_settings
from voxmill.project import ROOT

TEXT = """\
name: 1.10
datasets:
  no: &first {raw: é.h5, labels: b.h5, unit: µm}
  day.2: {<<: *first, split: test}
task: {kind: affinities, lsds: }
training: {iterations: 1e4, seed: 010, optimizer: {lr: 1e-4}, augment: {mirror: no}}
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_values_mean_what_they_look_like(tmp_path, encoding, newline):
    (tmp_path / "a.yaml").write_text(TEXT, encoding, newline=newline)
    settings = read_settings([tmp_path / "a.yaml"])
    training = settings.training
    assert (settings.name, list(settings.datasets), settings.task.lsds) == ("1.10", ["no", "day.2"], None)
    assert (training.iterations, training.seed, training.optimizer.lr, training.augment.mirror) == (
        10000,
        10,
        1e-4,
        False,
    )
    assert (settings.datasets["day.2"].raw.path, settings.datasets["day.2"].unit) == ("é.h5", "um")
    assert with_values(settings, {"datasets.day.2.split": "validation"}).datasets["day.2"].split == "validation"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"name: a\ntask: b\nname: c\n", 'line 3, column 1: "name" was given on line 1 already.'),
        (b"task:\n\tkind: a\n", "Indent with spaces."),
        ("task:\N{NO-BREAK SPACE}\n  kind: a\n".encode(), "no-break spaces"),
        (b"name: [a\n", "line 2"),
        ("name: é".encode("cp1252"), "saved as UTF-8."),
        (b"#" * 2**19, "a config is limited to 256 KiB."),
        (b"a: " + b"[" * 5000, "a config is limited to 24 levels"),
        (b"a: &a [*a]", "a config is limited to 24 levels"),
        (
            b"0: &0 a\n" + b"".join(b"%d: &%d [%s]\n" % (n + 1, n + 1, b"*%d," % n * 9) for n in range(12)),
            "100,000 values",
        ),
        (b"# nothing\n", "this holds no settings."),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_file_that_is_no_config(tmp_path, content, message):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(UserError, match=r"a\.yaml: ") as caught:
        read_settings([tmp_path / "a.yaml"])
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("1e-100", 1e-100),
        ("'3'", "3"),
        ("[2, same, True]", [2, "same", True]),
        ("null", None),
        ("off", ...),
        (".inf", ...),
    ],
)
def test_arguments_for_the_users_code(tmp_path, typed, meant):
    (tmp_path / "a.yaml").write_text(f"{TEXT}loss: {{kind: a.py:b, args: {{value: {typed}}}}}", "utf-8")
    if meant is ...:
        with pytest.raises(UserError, match=r"loss\.args: .* could be read in two ways"):
            read_settings([tmp_path / "a.yaml"])
    else:
        assert parse_experiment(as_data(read_settings([tmp_path / "a.yaml"]))).loss.args == {"value": meant}


@pytest.mark.parametrize("file", sorted(ROOT.glob("config/**/*.yaml")), ids=lambda file: file.name)
def test_the_shipped_configs_are_valid_and_read_back_the_same(file):
    settings = read_settings(with_what_it_builds_on(file), {"training": {"seed": "3"}})
    assert settings.training.seed == 3
    assert parse_experiment(as_data(settings)) == settings
