"""cuquant.nn: modules, whole models, and training through them."""
