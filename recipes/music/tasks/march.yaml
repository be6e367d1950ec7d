request: Compose a march in B flat major for cornet and tuba.
bpm: 116
meter: 4/4
length: 16
nvoice_want: 2
reference_tune: |
  X:1
  T:The Bridge Opens
  M:4/4
  L:1/8
  Q:1/4=116
  K:Bb
  V:1
  B2 FB d2 cB|c2 Ac f2 ed|e2 ge d2 fd|cBAG F2 GA|
  B2 FB d2 cB|c2 Ac f2 ga|b2 fd ecAc|B2 d2 B4|
  g2 eg b2 ag|f2 df B2 cd|e2 ce d2 Bd|cdec F2 GA|
  B2 FB d2 cB|c2 Ac f2 ga|b2 fd ecAc|B2 d2 B4|]
  V:2 clef=bass
  B,2 D2 B,2 F,2|A,2 F,2 A,2 C2|C2 E,2 F,2 B,2|E,2 F,2 A,2 C2|
  B,2 D2 B,2 F,2|A,2 F,2 D2 C2|D2 B,2 C2 F,2|B,2 F,2 B,4|
  E,2 G,2 E2 C2|D2 B,2 G,2 F,2|C2 A,2 B,2 G,2|E,2 C,2 F,2 E,2|
  D,2 F,2 B,2 F,2|A,2 F,2 D2 C2|D2 B,2 C2 F,2|B,2 F,2 B,4|]
poor_tune: |
  X:1
  T:A Poor Try
  M:4/4
  L:1/8
  Q:1/4=116
  K:Bb
  V:1
  |:B2 B2 d2 d2|B2 B2 f2 f2|B2 B2 d2 d2|c2 c2 B4:|
  |:B2 B2 d2 d2|B2 B2 f2 f2|B2 B2 d2 d2|c2 c2 B4:|
  V:2 clef=bass
  |:B,,8|B,,8|B,,8|B,,8:|
  |:B,,8|B,,8|B,,8|B,,8:|
