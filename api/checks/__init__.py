"""`viewgrain check`: tests of a dataset's records, labels, cameras and object poses."""
