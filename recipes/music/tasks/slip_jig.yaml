request: Compose a slip jig in E Dorian.
bpm: 120
meter: 9/8
length: 8
nvoice_want: 1
reference_tune: |
  X:1
  T:Rain on the Turf
  M:9/8
  L:1/8
  Q:3/8=120
  K:Edor
  E2B BAB G2A|B2e dBA F2D|E2B BAB G2B|AFD DEF A3|
  e2B efg f2d|e2B dBA F2D|E2B BAB d2B|AFD GFD E3|]
poor_tune: |
  X:1
  T:A Poor Try
  M:9/8
  L:1/8
  Q:3/8=120
  K:Edor
  E3 ^A3 =f3|_B3 ^d3 =C3|^G3 =c3 ^e3|_E3 a3 ^C3|
  =F3 B3 _e3|^A3 D3 ^g3|=c3 ^F3 _b3|E3 _A3 ^d3|]
