"""The stores that hold a run, local or remote, and the upload of a rank's files to them."""
