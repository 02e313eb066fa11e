task: offpolicy
data: {name: ads, size: 300}
sweep: {policy: [{name: uniform}, {name: constant, action: ad1}]}

report: false
