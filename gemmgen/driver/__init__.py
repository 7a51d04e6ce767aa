"""Programs, queues and launches on one OpenCL driver."""
