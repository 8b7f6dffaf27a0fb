"""The front end for TFLite files, which it reads with the `tflite` schema package."""
