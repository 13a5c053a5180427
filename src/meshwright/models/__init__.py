"""The models that the commands train, as plain one-device modules that know nothing of sharding."""
