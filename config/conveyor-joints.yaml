# The simulated conveyor in joint space. Its labels are the measured joints.
# docs/robot-file.md explains every key.
version: 1

streams:
  camera:
    type: image
    topic: camera/image_raw
    crop: [48, 48, 192, 192]
    size: [96, 96]
    count: 3
    spacing_s: 0.25
  joints:
    type: joints
    topic: joint_states
    names: [shoulder_pan, shoulder_lift, elbow, wrist_1, wrist_2, wrist_3]
  gripper:
    type: joints
    topic: joint_states
    names: [finger_left]
    scale: 2  # converts one finger's position to the width
  wrench:
    type: wrench
    topic: wrench
    observe: false  # for the force limit only

arms:
  arm:
    action: joints
    state: joints
    labels: measured
    force: [wrench]
    controller:
      preset: forward_position
      topic: target_joints
      rate_hz: 100
      actuation_lag_s: 0.08
    gripper:
      state: gripper
      topic: target_gripper
      width_m: [0, 0.108]
    # Far faster than a first run on hardware should be: the cube moves at up to 0.375 m/s.
    limits:
      joint_range_rad:
        shoulder_pan: [-2, 2]
        shoulder_lift: [-2.8, -0.3]
        elbow: [0.3, 2.9]
        wrist_1: [-3.2, -0.3]
        wrist_2: [-2.2, -1]
        wrist_3: [-2.5, 2.5]
      speed_rad_per_s: 3
      acceleration_rad_per_s2: 25
      distance_rad: 0.7
      force_n: 150
      torque_nm: 25
