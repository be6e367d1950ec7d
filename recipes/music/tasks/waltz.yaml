request: Compose a gentle waltz in F major, with a bass line.
bpm: 138
meter: 3/4
length: 16
nvoice_want: 2
reference_tune: |
  X:1
  T:Lanterns on the Pond
  M:3/4
  L:1/8
  Q:1/4=138
  K:F
  V:1
  A2 c2 fe|d2 c2 AF|G2 B2 dc|A3 G F2|
  A2 c2 fe|d2 f2 ed|c2 BA GE|F4 c2|
  f2 a2 gf|e2 g2 ec|d2 f2 dB|c3 B AG|
  A2 c2 fe|d2 f2 ed|c2 BA GE|F6|]
  V:2 clef=bass
  F,4 A,2|B,2 A,2 F,2|E,2 G,2 B,2|F,2 C2 A,2|
  F,4 A,2|B,4 G,2|A,2 G,2 C,2|F,2 C,2 A,2|
  D4 B,2|C4 G,2|B,2 D2 G,2|A,2 E,2 C,2|
  F,4 A,2|B,4 G,2|A,2 G,2 C,2|F,6|]
poor_tune: |
  X:1
  T:A Poor Try
  M:3/4
  L:1/8
  Q:1/4=138
  K:F
  V:1
  |:F2 G2 A2|G2 A2 B2|A2 B2 c2|B2 A2 G2|F2 G2 A2|G2 A2 B2|A2 G2 G2|F6:|
  V:2 clef=bass
  |:E,6|F,6|G,6|A,6|E,6|F,6|B,6|E,6:|
