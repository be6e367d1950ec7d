request: |
  Design the home page of Rye & Shine, a neighbourhood bakery. It needs a navigation bar, a headline with a button to
  order, three breads with prices, the opening hours, and a footer with the address.
page: |
  <!doctype html>
  <style>
    body { margin: 0; font: 18px/1.5 Georgia, serif; color: #422006; background: #fffbeb }
    nav, footer { display: flex; gap: 32px; padding: 20px 80px; color: #fffbeb; background: #422006 }
    nav b { margin-right: auto }
    header { padding: 70px 80px; background: linear-gradient(120deg, #fde68a, #fdba74) }
    h1 { margin: 0 0 28px; font-size: 54px }
    header a { padding: 14px 28px; border-radius: 28px; color: white; background: #9a3412 }
    main { display: grid; grid-template-columns: repeat(3, 1fr); gap: 28px; padding: 48px 80px }
    article { padding: 8px 28px; border-top: 6px solid #c2410c; background: white; box-shadow: 0 4px 14px #0002 }
    section { padding: 0 80px 40px }
  </style>
  <nav><b>Rye &amp; Shine</b><a>Breads</a><a>Hours</a><a>Find us</a></nav>
  <header><h1>Out of the oven at six.</h1><a>Order for tomorrow</a></header>
  <main>
    <article><h2>Dark rye</h2><p>Dense, sour, with caraway.</p><p><b>€5.20</b></p></article>
    <article><h2>Country loaf</h2><p>Proved for two days.</p><p><b>€4.80</b></p></article>
    <article><h2>Seeded spelt</h2><p>With flax and sunflower.</p><p><b>€5.60</b></p></article>
  </main>
  <section><h2>Opening hours</h2>Tuesday to Friday, 6:00–18:00<br>Weekends, 7:00–13:00</section>
  <footer>12 Mill Lane, Eastbrook</footer>
poor: |
  <!doctype html>
  <h1>Rye &amp; Shine</h1><p>We sell bread.</p><button>Order</button>
