name: voxmill
display_name: voxmill
contributions:
  commands:
    - id: voxmill.get_reader
      title: Open voxmill's results over their raw data
      python_name: voxmill.viewing.napari_reader:get_reader
  readers:
    - command: voxmill.get_reader
      filename_patterns: ["*.zarr", "*.zarr/"]
      accepts_directories: true
