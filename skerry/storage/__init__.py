"""Files in folders and on S3, behind one interface."""
