# Your own CSV, TSV, JSON Lines or Parquet. docs/data.md lists every setting.
name: custom
path: null # a file, a folder, a glob or a Hugging Face dataset id
test_path: null # null: test rows are held out of `path`
label: null # the column to predict
dense: [] # numbers to read as amounts, besides the float columns
lists: [] # text columns of ids joined by `list_separator`
list_separator: "|"
ignore: []
