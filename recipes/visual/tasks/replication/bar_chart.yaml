request: |
  A bar chart on white. The axis is a #111827 rectangle at (60, 420), 520 wide and 4 high. Five bars stand on it, each 80
  wide, with gaps of 20, the first at x = 80. From the left they are 120, 260, 180, 340 and 220 high. The tallest is
  #f97316, and the others are #0ea5e9.
page: |
  <!doctype html>
  <style>
    main { position: absolute; left: 60px; top: 0; width: 480px; height: 420px; padding: 0 20px;
           border-bottom: 4px solid #111827; display: flex; gap: 20px; align-items: flex-end }
    div { width: 80px; background: #0ea5e9 }
  </style>
  <main>
    <div style="height: 120px"></div><div style="height: 260px"></div><div style="height: 180px"></div>
    <div style="height: 340px; background: #f97316"></div><div style="height: 220px"></div>
  </main>
wrong: {old: flex-end, new: flex-start}
