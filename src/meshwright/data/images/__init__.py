"""Making the feature folders that `data.features` reads, from folders of labelled images."""
