"""`Tensor` for annotations in the modules that it is built from. The stub gives the real class."""

type Tensor = object
