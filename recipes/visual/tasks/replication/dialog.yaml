request: |
  A dialog, centred on #475569. With its #0f172a border, 10 thick, it is 400 wide and 280 high. It is white inside, with a
  #2563eb title bar, 50 high, across the top. Two buttons, each 100 wide and 40 high, sit side by side at the bottom right,
  20 from the border's inner edges and 20 apart. The left one is #cbd5e1, and the right one #16a34a.
page: |
  <!doctype html>
  <style>
    body { background: #475569 }
    main { position: fixed; inset: 0; margin: auto; box-sizing: border-box; width: 400px; height: 280px;
           border: 10px solid #0f172a; background: white }
    header { height: 50px; background: #2563eb }
    div { position: absolute; bottom: 20px; width: 100px; height: 40px }
  </style>
  <main>
    <header></header>
    <div style="right: 140px; background: #cbd5e1"></div><div style="right: 20px; background: #16a34a"></div>
  </main>
wrong: {old: "box-sizing: border-box; ", new: ""}
