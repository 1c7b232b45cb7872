"""Markdown that would run a script, make a request or restyle the page if any of it were taken as HTML."""

HOSTILE = """\
<script>window.owned = 1</script>

<img src="/loaded" onerror="window.owned = 2"> <svg onload="window.owned = 3"> <style>body { display: none }</style>

![picture](https://pictures.invalid/a.png) ![own](/loaded) [![inner](https://pictures.invalid/b.png)](https://b.invalid)

[script](javascript:window.owned=4) [entity](&#106;avascript:window.owned=5) <javascript:window.owned=6>
[quote](https://a.invalid/"onmouseover="window.owned=7 "title\\" onclick=\\"window.owned=8")

[reference]: javascript:window.owned=9

```"><img/src=/loaded>
</code></pre><iframe src="/loaded"></iframe>
```

```html
<script>window.owned = 10</script>
```

| <b onclick="window.owned = 11">a</b> |
|:-:|
| <base href="/loaded"> |
"""
