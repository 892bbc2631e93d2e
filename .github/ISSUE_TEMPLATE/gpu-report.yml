name: GPU report
description: A wrong result, a crash or a slow kernel, or results from a GPU that lowprec has not run on.
body:
  - type: markdown
    attributes:
      value: |
        Run `lowprec report`. If it is about speed, run `lowprec tune` first, so that the report has its results.
  - type: textarea
    id: report
    attributes:
      label: lowprec-report.json
      description: Drop the file here. It holds no model, user name or home folder, but read it over first.
    validations:
      required: true
  - type: textarea
    id: problem
    attributes:
      label: What went wrong, if anything
      description: What you ran, what you expected and what you got. Add `print(lowprec.explain(...))` for the call.
