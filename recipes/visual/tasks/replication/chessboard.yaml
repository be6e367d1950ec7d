request: |
  A chessboard, centred on #14532d. It has 8 by 8 squares of side 50, which alternate between #fef3c7 and #92400e. The
  top left square is the light one. A black frame, 10 thick, lies around the squares.
page: |
  <!doctype html>
  <body style="background: #14532d">
  <main style="position: absolute; left: 110px; top: 30px; border: 10px solid black; display: grid;
               grid-template: repeat(8, 50px) / repeat(8, 50px)"></main>
  <script>
    for (let n = 0; n < 64; n++) {
      const square = document.querySelector("main").appendChild(document.createElement("div"));
      square.style.background = (n + (n >> 3)) % 2 ? "#92400e" : "#fef3c7";
    }
  </script>
wrong: {old: "(n + (n >> 3))", new: "n"}
