task: td
env: {factory: 'own_code:Drift'}
features: {name: fourier}
episodes: 20
report: false
