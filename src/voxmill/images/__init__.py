"""All that is particular to images, volumes and videos, from their config to their scores."""
