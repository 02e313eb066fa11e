task: td
env: {factory: 'own_code:Drift'}
features: {name: fourier}
episodes: 5
report: false
