request: |
  Design a dark pricing page for Keepsake, a backup service. It needs a headline, three plans side by side, each with a
  price, a list of features and a button, a highlight on the recommended plan, and two questions with their answers.
page: |
  <!doctype html>
  <style>
    body { margin: 48px 120px; font: 17px/1.6 sans-serif; color: #e2e8f0; background: #0f172a }
    h1 { margin-bottom: 40px; font-size: 42px; text-align: center }
    main, section { display: flex; gap: 28px; margin-bottom: 32px }
    article, section div { flex: 1 }
    article { padding: 8px 28px 28px; border: 2px solid #334155; border-radius: 16px; background: #1e293b }
    .best { border-color: #34d399; background: #064e3b }
    b { font-size: 36px }
    button { width: 100%; padding: 12px; border: 0; border-radius: 8px; font: inherit; background: #34d399 }
  </style>
  <h1>Keepsake keeps every version</h1>
  <main>
    <article><h3>Solo</h3><b>$4</b> a month<ul><li>200 GB<li>One device</ul><button>Choose Solo</button></article>
    <article class="best">
      <h3>Family · Recommended</h3><b>$9</b> a month<ul><li>2 TB<li>Six devices</ul><button>Choose Family</button>
    </article>
    <article><h3>Studio</h3><b>$24</b> a month<ul><li>10 TB<li>Any device</ul><button>Choose Studio</button></article>
  </main>
  <section>
    <div><h3>Can I cancel?</h3>Yes, at the end of any month.</div>
    <div><h3>Who can read my files?</h3>Only you. The key stays on your device.</div>
  </section>
poor: |
  <!doctype html>
  <h1>Keepsake prices</h1><p>Plans start at $4.</p>
