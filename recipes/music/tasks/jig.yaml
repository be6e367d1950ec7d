request: Compose a lively jig in G major.
bpm: 112
meter: 6/8
length: 16
nvoice_want: 1
reference_tune: |
  X:1
  T:The Ferry Ticket
  M:6/8
  L:1/8
  Q:3/8=112
  K:G
  D|G2B dBG|c2e dBG|A2B cBA|BGE E2D|
  G2B dBG|c2e def|gdB cAF|AGF G2d|
  g2d Bcd|e2c ABc|d2B GAB|cAF D2d|
  g2d Bcd|ece g2e|dBG cAF|AGF G2|]
poor_tune: |
  X:1
  T:A Poor Try
  M:6/8
  L:1/8
  Q:3/8=112
  K:G
  |:GAG GAG|GAG A3|GAG GAG|AGA G3:|
  |:GAG GAG|ABA A3|GAG GAG|AGA G3:|
