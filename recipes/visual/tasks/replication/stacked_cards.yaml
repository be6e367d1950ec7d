request: |
  Three overlapping cards on #fafaf9, each 280 wide and 200 high. A #db2777 one is at (60, 60), a #7c3aed one at
  (180, 140), and a #0d9488 one at (300, 220). The middle card lies on top of both others.
page: |
  <!doctype html>
  <style>
    body { background: #fafaf9 }
    div { position: absolute; width: 280px; height: 200px }
  </style>
  <div style="left: 60px; top: 60px; background: #db2777"></div>
  <div style="left: 180px; top: 140px; background: #7c3aed; z-index: 1"></div>
  <div style="left: 300px; top: 220px; background: #0d9488"></div>
wrong: {old: "; z-index: 1", new: ""}
