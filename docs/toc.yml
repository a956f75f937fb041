# The site's sidebar. The README has the same list, for those who read the Markdown.
root: README
subtrees:
  - caption: Start
    entries:
      - file: docs/install
      - file: docs/quickstart
  - caption: How to
    entries:
      - file: docs/exact
      - file: docs/tasks
      - file: docs/fine-tuning
      - file: docs/recipes
      - file: docs/training
      - file: docs/saving
      - file: docs/corpus
      - file: docs/speed
      - file: docs/onnx
      - file: docs/distributed
      - file: docs/inspecting
      - file: docs/moving
      - file: docs/troubleshooting
  - caption: Reference
    entries:
      - file: docs/api
      - file: docs/patching
      - file: docs/op
      - file: docs/models
      - file: docs/backends
  - caption: Explanation
    entries:
      - file: docs/long-documents
      - file: docs/results
      - file: docs/defaults
      - file: docs/benchmarks
      - file: docs/architecture
  - caption: More
    entries:
      - file: docs/refused
      - file: CONTRIBUTING
      - file: CHANGELOG
