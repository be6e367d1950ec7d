request: Compose a reel in D major, in two parts that are each played twice.
bpm: 104
meter: 2/2
length: 32
nvoice_want: 1
reference_tune: |
  X:1
  T:Late for the Thresher
  M:2/2
  L:1/8
  Q:1/2=104
  K:D
  |:D2FA dAFA|B2GB AFDF|E2EF GFED|CEAG FDEC|
  D2FA dAFA|B2GB ABcd|egfd cABc|dBAF D4:|
  |:f2df afdf|g2eg fdAd|B2GB dcBA|Bcde fdec|
  f2df afdf|gbag fdcd|egfd cABc|dBAF D4:|
poor_tune: |
  X:1
  T:A Poor Try
  M:2/2
  L:1/8
  Q:1/2=104
  K:D
  |:D2d2 D2d2|A,2a2 A,2a2|D2d2 D2d2|G,2g2 G,2g2|
  D2d2 D2d2|A,2a2 A,2a2|G,2g2 A,2a2|D8:|
  |:d8|a8|d8|g8|d8|a8|g8|d8:|
