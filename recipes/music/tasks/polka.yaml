request: Compose a bright polka in A major.
bpm: 132
meter: 2/4
length: 16
nvoice_want: 1
reference_tune: |
  X:1
  T:Two Left Clogs
  M:2/4
  L:1/16
  Q:1/4=132
  K:A
  A2ce a2e2|f2af e2c2|d2Bd c2Ac|B2GB E4|
  A2ce a2e2|f2af e2c2|dcBd cBAG|A2c2 A4|
  e3f e2c2|d3e d2B2|c2Ac e2a2|gfed B4|
  e3f e2c2|defg a2f2|ecAc dBGB|A2c2 A4|]
poor_tune: |
  X:1
  T:A Poor Try
  M:2/4
  L:1/16
  Q:1/4=132
  K:A
  |:A2A2 A2A2|B2B2 B2B2|c2c2 c2c2|B2B2 B2B2|
  A2A2 A2A2|B2B2 B2B2|c2c2 B2B2|A8:|
