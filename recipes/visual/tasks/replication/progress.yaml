request: |
  Four progress bars on #18181b. Each track is #52525b, 500 wide and 40 high, with its left edge at x = 70. The first has
  its top at y = 70, and the gap between two tracks is 60. From the top they are filled, from the left, to 90% with #4ade80,
  to 65% with #38bdf8, to 40% with #fbbf24 and to 15% with #f87171. All corners are square.
page: |
  <!doctype html>
  <style>
    body { margin: 70px; display: grid; grid-auto-rows: 40px; gap: 60px; background: #18181b }
    div { display: flex; width: 500px; background: #52525b }
  </style>
  <div><i style="width: 90%; background: #4ade80"></i></div>
  <div><i style="width: 65%; background: #38bdf8"></i></div>
  <div><i style="width: 40%; background: #fbbf24"></i></div>
  <div><i style="width: 15%; background: #f87171"></i></div>
wrong: {old: "gap: 60px", new: "gap: 20px"}
