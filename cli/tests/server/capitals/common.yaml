# What the three tasks for lm-eval share. The answer of the last row is wrong on purpose.
dataset_path: json
dataset_kwargs:
  data_files:
    test: rows.jsonl
test_split: test
doc_to_text: "Spain: Madrid\nEgypt: Cairo\n{{country}}:"
