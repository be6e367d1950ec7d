request: Compose a minuet in A minor for two violins and cello.
bpm: 108
meter: 3/4
length: 8
nvoice_want: 3
reference_tune: |
  X:1
  T:The Clockmaker's Bow
  M:3/4
  L:1/8
  Q:1/4=108
  K:Am
  V:1
  e2 AB cd|e2 a2 ec|d2 fe dc|B2 ^GB E2|
  e2 AB cd|e2 a2 fd|c2 BA B^G|A6|]
  V:2
  c2 E2 A2|c4 A2|A4 F2|^G2 E2 B,2|
  c2 E2 A2|c4 A2|A2 D2 E2|C6|]
  V:3 clef=bass
  A,2 C2 A,2|A,2 E,2 C2|F,2 D,2 A,2|E,4 ^G,2|
  A,2 C2 A,2|C2 F,2 D,2|E,2 F,2 E,2|A,6|]
poor_tune: |
  X:1
  T:A Poor Try
  M:3/4
  L:1/8
  Q:1/4=108
  K:Am
  V:1
  |:a2 A2 a2|b2 B2 b2|a2 A2 a2|A6:|
  V:2
  |:E6|E6|F6|E6:|
  V:3 clef=bass
  |:D,6|D,6|B,,6|D,6:|
