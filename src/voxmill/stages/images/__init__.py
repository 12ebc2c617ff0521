"""The stages that are particular to images, volumes and videos."""
