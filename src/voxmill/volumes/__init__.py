"""Arrays that know their place in the world, and the files that hold them."""
