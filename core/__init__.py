"""What a sample is: views, typed fields, cameras, codecs and errors."""
