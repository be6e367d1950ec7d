request: |
  A sunset. The sky fills the top 320 rows with a linear gradient, from #312e81 at its top to #fb923c at its bottom. Below
  it is #0c4a6e sea. A #fde047 sun of radius 80 has its centre at (440, 320), and the sea hides its lower half. A #1c1917
  mountain is the triangle (0, 320), (160, 140), (320, 320).
page: |
  <!doctype html>
  <body style="margin: 0">
  <svg width="640" height="480" style="display: block; background: linear-gradient(#312e81, #fb923c 320px)">
    <circle cx="440" cy="320" r="80" fill="#fde047"/>
    <rect y="320" width="640" height="160" fill="#0c4a6e"/>
    <polygon points="0,320 160,140 320,320" fill="#1c1917"/>
  </svg>
wrong: {old: "#fb923c 320px", new: "#fb923c"}
