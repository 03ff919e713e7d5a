name: Bug
description: A wrong result, an error that should not be, or a slow kernel
body:
  - type: textarea
    attributes:
      label: The kernel and the call
      description: The smallest program that shows it, with the tensors' shapes, dtypes and device.
      render: python
    validations:
      required: true
  - type: textarea
    attributes:
      label: What happened, and what you expected
    validations:
      required: true
  - type: textarea
    attributes:
      label: The report of `torch-pallas selftest`
      description: Run it on the machine where this happens. It lists the versions, and tries the accelerator.
      render: text
    validations:
      required: true
