r"""`--mask-pii`: replaces e-mail addresses and public IP addresses with reserved ones.

An e-mail address may be in any script, and its sign may be `@`, `%40`, `＠`, `\@`, `&#64;` or a JSON escape. Logins
(`git@host:repo`, `ssh://user@host`), file names (`logo@2x.png`), versions (`react@18.2.0`) and code (`A@B.dot(c)`)
stay. Private, loopback, multicast and documentation ranges stay too, as do bare prefixes, and numbers that are marked
as a version, a section or an amount. What could be either is masked, such as four bare numbers or `query@key.mT`.

These are missed:

- `ann at mill dot org`, `ann @ mill.org` and `"ann lee"@mill.org`.
- An address that looks like a login or like code: `https://ann@mill.org/page`, or `a@b.farm`.
- An IP address that looks like a version, as in `release 8.8.8.8`, or that has leading zeros or dashes.
- Part of a name in a script without spaces. Up to 4 Chinese characters or 12 other letters before the sign are masked,
  and none if the name ends in Latin letters or digits, or the domain has a rare ending.
"""
