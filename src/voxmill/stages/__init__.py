"""What each rule does. A stage joins files to the numerical code, and returns the paths that it wrote."""
