"""What every kind of run shares: the driver, sinks, the folder and the tensor file. It imports no array framework."""
