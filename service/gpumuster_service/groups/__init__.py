"""Groups and their runs: a pure lifecycle, and the controller that carries out its instructions."""
