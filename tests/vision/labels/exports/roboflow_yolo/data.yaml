nc: 3
names: [pen, cup, ring]
