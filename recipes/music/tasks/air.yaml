request: Compose a slow, sad air in D minor.
bpm: 66
meter: 4/4
length: 8
nvoice_want: 1
reference_tune: |
  X:1
  T:The Empty Harbour
  M:4/4
  L:1/8
  Q:1/4=66
  K:Dm
  A,2|D3E F2GA|B2AG A2FD|G3A F2ED|E2CE A,2A,C|
  D3E F2GA|d2cB A2FA|B2AG FDEC|D6|]
poor_tune: |
  X:1
  T:A Poor Try
  M:4/4
  L:1/8
  Q:1/4=66
  K:Dm
  D8|z6 E2|F8|z6 E2|D8|z6 E2|F4 z4|D8|]
