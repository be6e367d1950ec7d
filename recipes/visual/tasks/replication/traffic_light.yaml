request: |
  A traffic light on #bae6fd. Its housing is a #1f2937 rectangle at (250, 30), 140 wide and 360 high, with corners of
  radius 30. Three round lamps of diameter 100 have their centres at x = 320 and y = 100, 210 and 320. From the top they
  are #ef4444, #facc15 and #22c55e. A #6b7280 pole, 30 wide, runs from the middle of the housing's lower edge to the bottom.
page: |
  <!doctype html>
  <body style="margin: 0; background: #bae6fd">
  <svg width="640" height="480" style="display: block">
    <rect x="250" y="30" width="140" height="360" rx="30" fill="#1f2937"/>
    <rect x="305" y="390" width="30" height="90" fill="#6b7280"/>
    <g transform="translate(320)">
      <circle cy="100" r="50" fill="#ef4444"/><circle cy="210" r="50" fill="#facc15"/>
      <circle cy="320" r="50" fill="#22c55e"/>
    </g>
  </svg>
wrong: {old: "translate(320)", new: "translate(370)"}
