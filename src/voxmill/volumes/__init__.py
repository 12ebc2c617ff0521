"""Arrays that know their place in the world: boxes, geometry, order of axes, resampling and tiling."""
