import os

# Set before anything loads libtpu, so that nothing asks a cloud metadata server about the machine.
for name, value in {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "PJRT_DEVICE": "CPU",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
}.items():
    os.environ.setdefault(name, value)
