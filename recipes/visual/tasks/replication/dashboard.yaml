request: |
  A dashboard on #e2e8f0. A #1e293b bar, 60 high, spans the top. Below it a #6366f1 sidebar, 160 wide, runs down the left
  edge to the bottom. The remaining area has a padding of 20, and holds a 2 by 2 grid of equal white cards, 20 apart.
page: |
  <!doctype html>
  <style>
    body { margin: 0; height: 480px; display: grid; grid-template: 60px 1fr / 160px 1fr; background: #e2e8f0 }
    header { grid-column: span 2; background: #1e293b }
    nav { background: #6366f1 }
    main { display: grid; grid-template: 1fr 1fr / 1fr 1fr; gap: 20px; padding: 20px }
    div { background: white }
  </style>
  <header></header><nav></nav><main><div></div><div></div><div></div><div></div></main>
wrong: {old: "margin: 0; ", new: ""}
