"""The rules about silent errors: the job runs, all is finite, and the model is quietly wrong."""
