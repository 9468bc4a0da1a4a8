task: sudoku
custom_dataset: !function diffulex.bench.tasks.puzzles.sudokus
dataset_kwargs: {seed: 0, size: 256}
test_split: test
output_type: generate_until
# A spreadsheet drops a puzzle's leading zeros.
doc_to_text: |-
  Here is a 4x4 Sudoku, written row by row as 16 digits, with 0 for a blank. Fill the blanks so that every row, every
  column and every 2x2 box holds 1, 2, 3 and 4. Work it out between <reasoning> and </reasoning>. Then give all 16 digits
  of the finished grid, with nothing between them, as <answer>...</answer>.

  Sudoku: {{ (Puzzle | string).zfill(16) }}
doc_to_target: "{{Solution}}"
gen_prefix: <reasoning>
generation_kwargs: {until: [], do_sample: false, max_gen_toks: 256}
filter_list:
  - name: grid
    filter: [{function: custom, filter_fn: !function diffulex.bench.tasks.puzzles.grid }]
process_results: !function diffulex.bench.tasks.puzzles.judge_sudoku
metric_list:
  - {metric: cell_accuracy, aggregation: mean, higher_is_better: true}
  - {metric: solved, aggregation: mean, higher_is_better: true}
