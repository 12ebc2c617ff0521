"""The settings of experiments on images, volumes and videos."""
