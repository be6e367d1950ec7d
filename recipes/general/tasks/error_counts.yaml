problem_statement: >-
  service.log has a time, a level and a component on each line. Write counts.txt with one line `COMPONENT COUNT` for each
  component that has entries of level ERROR, the highest count first.
files:
  service.log: |
    09:00:01 INFO queue started
    09:00:07 ERROR store disk is full
    09:00:09 ERROR queue job 7 was dropped
    09:01:12 WARN mailer retrying after ERROR 451
    09:01:15 ERROR store disk is full
    09:02:40 INFO queue cleared the ERROR flag
tests:
  test.sh: |
    if cmp -s <(cat counts.txt | xargs) /tests/expected.txt; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
  expected.txt: |
    store 2 queue 1
solution: >-
  grep -E '^\S+ ERROR ' service.log | cut -d' ' -f3 | sort | uniq -c | sort -rn | while read n c; do echo $c $n; done >counts.txt
wrong_solution: >-
  grep ERROR service.log | cut -d' ' -f3 | sort | uniq -c | sort -rn | while read n c; do echo $c $n; done >counts.txt
