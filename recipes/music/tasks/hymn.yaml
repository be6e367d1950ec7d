request: Compose a hymn tune in C major for soprano, alto and bass.
bpm: 84
meter: 4/4
length: 8
nvoice_want: 3
reference_tune: |
  X:1
  T:First Light
  M:4/4
  L:1/8
  Q:1/4=84
  K:C
  V:1
  c2 GA G2 EG|A2 cB c2 G2|e2 dc d2 BG|A2 Bc d4|
  c2 GA G2 EG|A2 cd e2 ge|f2 ed ec dB|c8|]
  V:2
  E2 E2 D2 C2|F2 F2 E2 E2|G2 A2 B2 G2|F2 G2 B4|
  E2 E2 D2 C2|F2 A2 G2 c2|A2 G2 G2 G2|E8|]
  V:3 clef=bass
  C2 C2 B,2 G,2|F,2 A,2 G,2 C2|C2 F,2 G,2 E,2|D,2 E,2 G,4|
  A,2 C2 B,2 G,2|F,2 F,2 C2 E,2|D,2 E,2 C2 G,2|C,8|]
poor_tune: |
  X:1
  T:A Poor Try
  M:4/4
  L:1/8
  Q:1/4=84
  K:C
  V:1
  c4 d4|e4 d4|c4 d4|e4 f4|e4 d4|c4 d4|e4 d4|c8|]
  V:2
  B8|F8|B8|D8|F8|B8|F8|D8|]
  V:3 clef=bass
  C,8|D,8|C,8|E,8|C,8|D,8|G,8|C,8|]
