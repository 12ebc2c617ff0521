"""From the headers of images, volumes and videos to items on one grid, and the jobs that work on those."""
